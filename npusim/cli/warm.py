"""`npusim warm`: fill the kernel cache."""

from npusim.cli.console import progress_bar


def warm() -> None:
    """Compile every kernel for this CPU, so that no later run waits for the compiler. Useful in CI images."""
    from npusim.runtime.warming import warm_cache

    with progress_bar("Compiling kernels") as update:
        compiled, total, folder = warm_cache(update)
    print(f"{total} kernels are ready in {folder}; {compiled} were compiled now.")
