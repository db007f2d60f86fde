"""`doctor`: check that this machine can run shardkit, the fused kernels and given shards."""

import os
import platform

from shardkit.errors import format_error
from shardkit.runtime.environment import check_bytecode, check_devices, check_package_versions
from shardkit.runtime.kernels.toolchain import Check


def doctor(
    shards: str | os.PathLike[str] | None = None, *, trust_remote_code: bool = False
) -> list[Check]:
    """Return checks, each with a name, a status ("ok", "note" or "fail"), a detail and any fix."""
    checks = [Check("python", "ok", platform.python_version()), *check_package_versions()]
    checks.append(check_bytecode())
    try:
        checks += check_devices()
        if shards is not None:
            from shardkit.loader.preflight import check_loadable

            checks.append(check_loadable(shards, trust_remote_code=trust_remote_code))
    except ImportError as error:
        checks.append(
            Check(
                "imports",
                "fail",
                format_error(error),
                "Reinstall the package that failed to import.",
            )
        )
    return checks
