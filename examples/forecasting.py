"""Forecasts monthly airline passengers with neuralforecast, which builds its own Trainer. Nothing here names FastPath.

pip install neuralforecast
FASTPATH=1 python examples/forecasting.py [MODEL] [STEPS]
"""

import argparse

from neuralforecast import NeuralForecast, models
from neuralforecast.utils import AirPassengersDF

HORIZON = 12


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="NHITS", choices=models.__all__, metavar="MODEL")
    parser.add_argument("steps", nargs="?", default=1000, type=int)
    arguments = parser.parse_args()
    build = getattr(models, arguments.model)
    model = build(h=HORIZON, input_size=2 * HORIZON, max_steps=arguments.steps, enable_progress_bar=False)
    forecaster = NeuralForecast([model], freq="ME")
    forecaster.fit(AirPassengersDF)
    print("Forecast:", *(f"{each:.2f}" for each in forecaster.predict()[arguments.model]))


if __name__ == "__main__":
    main()
