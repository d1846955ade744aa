# Hydra's own settings, shared by every verb.
hydra:
  run:
    dir: ${geoalloc_path:${root}}/logs/${now:%Y-%m-%d_%H-%M-%S.%f}-${hydra.job.name}
  sweep:
    dir: ${hydra.run.dir}
    subdir: ${hydra.job.num}
  output_subdir: null
  job:
    chdir: false
