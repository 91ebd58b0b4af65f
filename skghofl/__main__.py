"""``python -m skghofl`` is the ``skghofl`` command."""

from skghofl._cli.app import app

if __name__ == "__main__":
    app(prog_name="skghofl")
