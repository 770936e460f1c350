from support.trainer import dense_twin, fresh_accelerator, tolerance, train  # noqa: F401
