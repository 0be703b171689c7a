"""Check that this machine, or every node of a cluster, is ready for work.

usage: dist-rec doctor [out=STORAGE_ROOT] [key=value ...]

  dist-rec doctor
  ray job submit -- python -m dist_rec.doctor out=s3://bucket/dist_rec

It checks versions, torch, FAISS, storage and an all-reduce between nodes. Each failure names its fix.
Under an autoscaler it starts two nodes of each type that has none up; device=cpu starts no GPU node.
"""

from dist_rec.commands.command import Command
from dist_rec.config import DoctorConfig
from dist_rec.core.errors import DistRecError


def _run(words: list[str]) -> None:
    from dist_rec.config.composition import compose_config

    config = compose_config(DoctorConfig, words)
    from dist_rec.commands.doctor.run import described, diagnose

    findings = diagnose(config)
    print(described(findings))
    if failed := {one.check: None for found in findings.values() for one in found if one.status == "FAILED"}:
        raise DistRecError(f"these checks failed: {', '.join(failed)}; each one's fix is above")
    print("\nno check failed")


COMMAND = Command(__doc__, DoctorConfig, _run)
