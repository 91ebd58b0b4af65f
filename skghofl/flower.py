"""The apps that run a study on Flower. It needs the ``flower`` extra.

Name them in a Flower app's ``pyproject.toml``, as ``skghofl.flower:server_app`` and
``skghofl.flower:client_app``. The manual lists their settings.
"""

from skghofl._base.errors import require_extra

require_extra("flower", "Running on Flower")

from skghofl._engines.flower_apps import client_app, server_app  # noqa: E402

__all__ = ["client_app", "server_app"]
