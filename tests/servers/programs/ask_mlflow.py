"""Asks the server at a port through MLflow's own client, and prints what it said."""

import json
import sys

import numpy as np
from mlflow.pyfunc.scoring_server.client import ScoringServerClient

client = ScoringServerClient("127.0.0.1", int(sys.argv[1]))
client.ping()
doubled = client.invoke(np.array([1, 2, 3])).get_predictions("ndarray").tolist()
print(json.dumps({"version": client.get_version(), "doubled": doubled}))
