"""`resume`: measures what an interrupted run lacks."""

from runner.cli import sweep
from runner.cli.parser import Parser
from runner.execution import launch
from runner.system import interrupts


@interrupts.on_sigterm()
def main(argv: list[str]) -> int:
    parser = Parser(prog="python -m runner resume", description="Measure what a run lacks.")
    parser.add_argument("RUN", help="a run's folder, such as outputs/latest")
    return sweep.finish(*launch.resume(parser.read(argv).RUN))
