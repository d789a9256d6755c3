"""Small control tasks in physical and monetary units, each with a reference controller.

``TUNING_TASKS`` were used to choose the defaults. No design or value was selected on ``HELD_OUT_TASKS``.
"""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Task(gym.Env):
    """A subclass defines ``sample_state``, ``advance_state`` and ``select_reference_action``."""

    episode_length = 100

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.state = 0, self.sample_state()
        return np.array(self.state, dtype=np.float32), {}

    def step(self, action):
        self.time += 1
        self.state, reward, terminated = self.advance_state(*self.state, action)
        return np.array(self.state, dtype=np.float32), float(reward), terminated, self.time == self.episode_length, {}


class Thermostat(Task):
    """Hold a room at its set point with a heater. Kelvin and watts; a step is ten minutes."""

    observation_space = spaces.Box(230, 340, (3,))  # room, outside, set point
    action_space = spaces.Box(0, 5000)

    def sample_state(self):
        return self.np_random.uniform([283, 265, 291], [298, 285, 296])

    def advance_state(self, room, outside, set_point, action):
        room += 600 * (action[0] - 120 * (room - outside)) / 1.5e6 + self.np_random.normal(0, 0.05)
        outside += self.np_random.normal(0, 0.2)
        return (room, outside, set_point), -0.1 * abs(room - set_point) - 1e-5 * action[0], False

    @staticmethod
    def select_reference_action(observation):
        """Feedforward of the heat loss, plus proportional feedback."""
        room, outside, set_point = observation
        return np.clip([120 * (set_point - outside) + 2000 * (set_point - room)], 0, 5000)


class Inventory(Task):
    """Order stock that arrives two days later. Units and dollars; unmet demand is lost."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))  # on hand, and the order that arrives next
    action_space = spaces.Box(0, 400)
    has_backorders, base_stock = False, 325

    def sample_state(self):
        return self.np_random.uniform([100, 50], [200, 150])

    def advance_state(self, stock, in_transit, action):
        stock -= max(self.np_random.normal(100, 25), 0)
        cost = max(stock, 0) + 5 * max(-stock, 0)
        return ((stock if self.has_backorders else max(stock, 0)) + in_transit, action[0]), -cost, False

    def select_reference_action(self, observation):
        """The base-stock policy, at the level with the lowest simulated cost."""
        return np.clip([self.base_stock - observation.sum()], 0, 400)


class BackorderInventory(Inventory):
    """Unmet demand waits, and costs every day."""

    has_backorders, base_stock = True, 343


class Crane(Task):
    """Move a 2-tonne trolley to a target on a rail. Metres, seconds and newtons."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,))  # position, velocity, target
    action_space = spaces.Box(-4000, 4000)

    def sample_state(self):
        return self.np_random.uniform([100, 0, 100], [160, 0, 160])

    def advance_state(self, position, velocity, target, action):
        velocity += 0.5 * (action[0] - 100 * velocity) / 2000
        position += 0.5 * velocity
        return (position, velocity, target), -abs(position - target) - 1e-4 * abs(action[0]), False

    @staticmethod
    def select_reference_action(observation):
        """Proportional-derivative control."""
        position, velocity, target = observation
        return np.clip([1000 * (target - position) - 2500 * velocity], -4000, 4000)


class Mixer(Task):
    """Feed a reagent that uses up a solvent, and hold both stocks. Kilograms and litres; errors accumulate."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(np.float32([0, 0]), np.float32([10, 500]))
    episode_length = 200

    def sample_state(self):
        return self.np_random.uniform([45, 900], [55, 1100])

    def advance_state(self, reagent, solvent, action):
        reagent += action[0] - 7 + self.np_random.normal(0, 0.3)
        solvent += action[1] - 20 * action[0] + self.np_random.normal(0, 5)
        return (reagent, solvent), -(((reagent - 50) / 5) ** 2) - ((solvent - 1000) / 100) ** 2, False

    @staticmethod
    def select_reference_action(observation):
        """Deadbeat control of both."""
        reagent, solvent = observation
        feed = np.clip(57 - reagent, 0, 10)
        return np.array([feed, np.clip(20 * feed + 1000 - solvent, 0, 500)])


class Levitator(Task):
    """Hold a 1 kg body at an unstable equilibrium. Metres, seconds and newtons; nothing ends a runaway."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))  # height, velocity
    action_space = spaces.Box(0, 24)
    episode_length = 300

    def sample_state(self):
        return self.np_random.uniform([2, -1], [6, 1])

    def advance_state(self, height, velocity, action):
        velocity += 0.1 * (action[0] - 14 + 3 * np.tanh(height - 4) - 0.5 * velocity) + self.np_random.normal(0, 0.03)
        height += 0.1 * velocity
        return (height, velocity), -((height - 4) ** 2) - 0.1 * velocity**2, False

    @staticmethod
    def select_reference_action(observation):
        """Feedback linearization, with the linear-quadratic regulator's gains."""
        height, velocity = observation
        return np.clip([14 - 3 * np.tanh(height - 4) - 27 * (height - 4) - 9.5 * velocity], 0, 24)


class WaterTank(Task):
    """Hold a level against a varying outflow with a pump. Millimetres and cubic metres a second."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))  # level, outflow
    action_space = spaces.Box(0, 0.004)
    episode_length = 200

    def sample_state(self):
        return self.np_random.uniform([1200, 0.001], [2800, 0.003])

    def advance_state(self, level, outflow, action):
        level += 1000 * 60 * (action[0] - outflow) / 1.5
        outflow = np.clip(outflow + self.np_random.normal(0, 1e-4), 0.0005, 0.0035)
        has_failed = not 0 < level < 4000
        return (level, outflow), 1 - abs(level - 2000) / 2000, has_failed

    @staticmethod
    def select_reference_action(observation):
        """Deadbeat control."""
        level, outflow = observation
        return np.clip([outflow + (2000 - level) / 40_000], 0, 0.004)


class Battery(Task):
    """Buy, hold or sell 250 kW for an hour as the price moves. Watt-hours and dollars a megawatt-hour."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,))  # charge, price, hour
    action_space = spaces.Discrete(3)
    episode_length = 96

    def sample_state(self):
        return 0.0, 60.0, 0

    def advance_state(self, charge, price, hour, action):
        change = np.clip(charge + 250_000 * (1 - int(action)), 0, 1_000_000) - charge
        revenue = -change / 1e6 * price * (1.0 if change > 0 else 0.9)
        hour = (hour + 1) % 24
        return (
            (charge + change, 60 - 30 * np.sin(hour * np.pi / 12) + self.np_random.normal(0, 5), hour),
            revenue,
            False,
        )

    @staticmethod
    def select_reference_action(observation):
        """Buy in the four cheapest hours of the day, and sell in the four most expensive."""
        hour = observation[2]
        return 0 if 4 <= hour < 8 else 2 if 16 <= hour < 20 else 1


class Reactor(Task):
    """Hold a vessel's pressure and temperature with a feed valve and a cooler. Pascals, kelvin, percent and watts."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(np.float32([0, -80_000]), np.float32([100, 0]))
    episode_length = 150

    def sample_state(self):
        return self.np_random.uniform([2.0e6, 440], [2.6e6, 470])

    def advance_state(self, pressure, temperature, action):
        feed, cooling = action
        pressure += 1500 * feed - 0.02 * pressure + 800 * (temperature - 450) + self.np_random.normal(0, 3000)
        temperature += (700 * feed + cooling) / 20_000 + self.np_random.normal(0, 0.2)
        return (pressure, temperature), -(((pressure - 2.3e6) / 1e5) ** 2) - ((temperature - 450) / 5) ** 2, False

    @staticmethod
    def select_reference_action(observation):
        """Deadbeat control of both."""
        pressure, temperature = observation
        feed = np.clip((2.3e6 - 0.98 * pressure - 800 * (temperature - 450)) / 1500, 0, 100)
        return np.array([feed, np.clip(20_000 * (450 - temperature) - 700 * feed, -80_000, 0)])


TUNING_TASKS = {task.__name__: task for task in (Thermostat, BackorderInventory, Crane, Mixer, Levitator)}
HELD_OUT_TASKS = {task.__name__: task for task in (Inventory, WaterTank, Battery, Reactor)}
