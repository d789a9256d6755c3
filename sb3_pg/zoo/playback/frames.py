"""Converting an env's frames to what a video encoder accepts."""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn, tile_images


class Uint8FrameWrapper(VecEnvWrapper):
    """Renders RGB frames of ``uint8``, also from grayscale frames and from floats between 0 and 1."""

    def __init__(self, venv: VecEnv, env_id: str) -> None:
        render_modes = venv.get_attr("metadata")[0].get("render_modes", [])
        if "rgb_array" not in render_modes or venv.render_mode != "rgb_array":
            venv.close()
            raise ValueError(
                f"record_video needs the render mode 'rgb_array', but {env_id} has "
                f"metadata['render_modes']={render_modes} and render_mode={venv.render_mode!r}."
            )
        super().__init__(venv)
        self._has_unit_range = True

    def reset(self) -> VecEnvObs:
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        return self.venv.step_wait()

    def render(self, mode: str | None = None) -> np.ndarray:
        return tile_images([self._convert_frame(frame) for frame in self.venv.get_images()])

    def _convert_frame(self, frame: Any) -> np.ndarray:
        if frame is None:
            raise ValueError("record_video needs frames, but the env's render() returned None.")
        frame = np.atleast_3d(frame)
        if frame.dtype.kind in "fb":
            self._has_unit_range &= bool(frame.max() <= 1 + 1e-3)  # a later dark frame must not change the scale
            frame = np.round(frame * (255.0 if self._has_unit_range else 1.0))
        return np.broadcast_to(frame[..., :3], (*frame.shape[:2], 3)).clip(0, 255).astype(np.uint8)
