"""`python -m jax_ssm`."""

from jax_ssm._command import main

if __name__ == "__main__":
    main()
