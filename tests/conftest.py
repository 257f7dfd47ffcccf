from hypothesis import HealthCheck, settings

# The first example of a test may compile a kernel, so no deadline applies.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
