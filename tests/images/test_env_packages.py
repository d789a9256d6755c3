import sys

import gymnasium as gym

from sb3_pg.zoo.config.env_ids import import_packages


def test_import_packages_calls_registration_entry_point(tmp_path, monkeypatch):
    (tmp_path / "grid_games.py").write_text(
        "import gymnasium\ndef register_envs(): gymnasium.register('GridGame-v0', 'grid_games:GridGame')"
    )
    (metadata_directory := tmp_path / "grid_games-1.dist-info").mkdir()
    (metadata_directory / "METADATA").write_text("Name: grid_games\nVersion: 1")
    (metadata_directory / "entry_points.txt").write_text("[gymnasium.envs]\nGrid = grid_games:register_envs")
    monkeypatch.syspath_prepend(tmp_path)
    import_packages(["grid_games"])
    del sys.modules["grid_games"]
    assert gym.registry.pop("GridGame-v0").entry_point == "grid_games:GridGame"
