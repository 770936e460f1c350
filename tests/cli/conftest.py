from support.trainer import dense_twin, empty_loss_plot, fresh_accelerator, layers, tolerance, train  # noqa: F401
