"""Why a driver offers no GPU, and what to do about each cause."""

from pathlib import PurePath

from . import libcuda
from .errors import DriverError
from .machine import NO_ANSWER, UNKNOWN_CUDA, Driver, Machine, version_in

# Results of cuInit.
_STUB_LIBRARY = 34
_NO_DEVICE, _INVALID_DEVICE = 100, 101
_SYSTEM_NOT_READY, _DRIVER_MISMATCH, _COMPAT_NOT_SUPPORTED = 802, 803, 804

_PASS_GPUS_IN = (
    "Start the container with `docker run --gpus all` (podman: `--device nvidia.com/gpu=all`; "
    "Apptainer: `--nv`; Kubernetes: a limit for nvidia.com/gpu)."
)
_WINDOWS_DRIVER = (
    "Install NVIDIA's Windows driver on the host, then run `wsl --shutdown`. "
    "Never install a Linux driver inside WSL."
)
_ON_A_JETSON = {  # By whether this is a container.
    True: "On a Jetson, the option is `--runtime nvidia`.",
    False: "On a Jetson, the driver is part of JetPack: `sudo apt install nvidia-jetpack`.",
}

_Fault = tuple[str, str, str]  # Code, cause, fix.


def require_gpu(package: str, machine: Machine, device: int = 0) -> Driver:
    """The machine's driver, provided that it works and shows `device`."""
    driver = machine.driver
    if driver is None:
        code, cause, fix = _no_driver(machine)
    elif driver.init_error not in (0, _NO_DEVICE, _INVALID_DEVICE):
        code, cause, fix = _failed_start(machine, driver)
    elif driver.init_error or not 0 <= device < len(machine.gpus):
        code, cause, fix = _missing_gpu(machine, device)
    else:
        return driver
    message = f"{package} cannot use a GPU: {cause}."
    raise DriverError(message, fix=fix, code=code) from machine.cause


def _no_driver(machine: Machine) -> _Fault:
    cause = f"NVIDIA's driver library, {libcuda.NAME}, did not load"
    if machine.driver_error:
        cause += f" ({machine.driver_error})"
    fixes = [_PASS_GPUS_IN] * machine.container + [_WINDOWS_DRIVER] * machine.wsl
    otherwise = "Install NVIDIA's driver, and check that `nvidia-smi` lists a GPU."
    if machine.platform == "linux-aarch64" and not machine.wsl:
        fixes = [*(fixes or [otherwise]), _ON_A_JETSON[machine.container]]
    return "no-driver", cause, " ".join(fixes) or otherwise


def _failed_start(machine: Machine, driver: Driver) -> _Fault:
    if driver.init_error == _STUB_LIBRARY:
        cause = f"{driver.library} is the CUDA toolkit's link-time stub, not a driver (error 34)"
        return "stub-driver", cause, f"{_drop_library(driver)}."
    if driver.init_error == _DRIVER_MISMATCH:
        return "driver-mismatch", f"{_versions(driver)} (error 803)", _mend_mismatch(driver)
    if driver.init_error == _COMPAT_NOT_SUPPORTED:
        cause = f"{_versions(driver)}, and only data-centre GPUs allow such a compat library"
        wanted = _library_version(driver) or "the library's version"
        fix = f"{_drop_library(driver)}. Or update the host's driver to {wanted} or newer."
        return "compat-unsupported", f"{cause} (error 804)", fix
    if driver.init_error == _SYSTEM_NOT_READY:
        return (
            "fabric-not-ready",
            "the NVSwitch fabric between this host's GPUs is not up (error 802)",
            "Start Fabric Manager on the host, in the driver's own version: "
            "`sudo systemctl start nvidia-fabricmanager`. No package or image is at fault.",
        )
    ending = f"failed to start (cuInit gave error {driver.init_error})"
    if driver.init_error == NO_ANSWER:
        ending = machine.driver_error or "gave no answer"
    return (
        "driver-failed",
        f"the driver {ending}",
        "On the host, see what `nvidia-smi` and `dmesg` say. Reloading the module nvidia_uvm, "
        "or a reboot, clears most such faults.",
    )


def _missing_gpu(machine: Machine, device: int) -> _Fault:
    visible = machine.visible_devices
    shown = f"cuda:{device} does not exist, and " * bool(machine.gpus)
    shown += f"the driver shows {len(machine.gpus) or 'no'} GPU{'s' * (len(machine.gpus) > 1)}"
    if visible is not None:
        return (
            "gpus-hidden",
            f"{shown} with CUDA_VISIBLE_DEVICES={visible!r}",
            "Unset CUDA_VISIBLE_DEVICES, or set it to indices or UUIDs that `nvidia-smi -L` lists. "
            "A process numbers its visible GPUs from 0.",
        )
    if machine.gpus:
        return "no-gpu", shown, f"Choose a device from 0 to {len(machine.gpus) - 1}."
    fix = "Check that `nvidia-smi` lists a GPU, and that this job was given one."
    return "no-gpu", shown, _PASS_GPUS_IN if machine.container else fix


def _library_version(driver: Driver) -> str | None:
    return driver.library_version or version_in(PurePath(driver.library).name)


def _versions(driver: Driver) -> str:
    host = driver.version or "another version"
    if version := _library_version(driver):
        return f"{driver.library} belongs to driver {version}, but the host runs {host}"
    cuda = "another version" if driver.cuda == UNKNOWN_CUDA else f"CUDA {driver.cuda}"
    return f"{driver.library} is a driver library for {cuda}, but the host runs {host}"


def _mend_mismatch(driver: Driver) -> str:
    if "compat" in driver.library:
        return f"{_drop_library(driver)}. The host's driver needs no compat library."
    return (
        "If the host's driver was upgraded since it last started, reboot it. "
        f"Otherwise: {_drop_library(driver)}."
    )


def _drop_library(driver: Driver) -> str:
    folder = PurePath(driver.library).parent
    entry = str(folder) if folder.name else f"the folder that holds this {driver.library}"
    in_cache = "/etc/ld.so.conf.d and run `ldconfig`"
    if driver.from_library_path is None:
        return f"Remove {entry} from LD_LIBRARY_PATH, or from {in_cache}"
    return f"Remove {entry} from {'LD_LIBRARY_PATH' if driver.from_library_path else in_cache}"
