"""From a config to each artefact, as a fresh command would resolve it."""

from geoalloc.dry_run import Listed, dry_run
from geoalloc.inputs import Inputs, job_of, protocol_settings
from geoalloc.reference.diagnosis import Diagnosing
from geoalloc.train import train


def train_now(config, wait=True):
    return train(config, Inputs(), wait)


def preview(configs):
    inputs = Inputs()
    dry_run([Listed(config, inputs.run(config)) for config in configs], inputs)


def known_run(config):
    return Inputs().run(config)


def text_of(config):
    return Inputs().text(config)


def probe_documents(config):
    return text_of(config).ensure()


def ensure_tokens(config):
    return Inputs().tokens(config).corpus(job_of(config))


def token_settings(config):
    settings = protocol_settings(job_of(config), Inputs().tokens(config))
    return {key: settings[key] for key in settings if key.startswith(("data.", "size.tokenizer"))}


def reference_of(config):
    return Inputs().reference(config)


def find_profile(config):
    return Inputs().profile(config).find()


def ensure_profile(config):
    return Inputs().profile(config).ensure()


def profile_folder(config):
    return Inputs().profile(config).file("profile.json").parent


def diagnosis_of(config):
    return Diagnosing(Inputs().measured_profile(config), config.diagnose)


def calibration_of(config):
    return Inputs().calibration(config)


def find_widths(config):
    return Inputs().widths(config).find()


def ensure_widths(config):
    return Inputs().widths(config).ensure()
