from launch.processes import jobs  # noqa: F401
