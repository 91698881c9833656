from support.machines import driver, sample_wheel  # noqa: F401
