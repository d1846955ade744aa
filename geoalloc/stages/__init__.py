"""Find or build each artefact. Heavy code is imported only on a miss."""
