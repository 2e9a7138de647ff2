"""The built-in compiled environments, by name."""

from randori.envs.builtin.board_games import Connect4, TicTacToe
from randori.envs.builtin.cartpole import CartPole
from randori.envs.builtin.corridor import Corridor
from randori.envs.builtin.pendulum import Pendulum
from randori.envs.builtin.rps import RockPaperScissors
from randori.envs.builtin.skirmish import Skirmish
from randori.envs.builtin.traffic import Traffic
from randori.envs.builtin.two_step import TwoStep
from randori.envs.compiled_games.game import CompiledGame
from randori.envs.env import Env

BUILT_IN: dict[str, type[Env | CompiledGame]] = {
    "cartpole": CartPole,
    "corridor": Corridor,
    "pendulum": Pendulum,
    "traffic": Traffic,
    "tictactoe": TicTacToe,
    "connect4": Connect4,
    "rps": RockPaperScissors,
    "two-step": TwoStep,
    "skirmish": Skirmish,
}
