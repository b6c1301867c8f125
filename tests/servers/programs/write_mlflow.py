"""Saves an MLflow model that doubles its input."""

import sys

import mlflow.pyfunc


class Doubler(mlflow.pyfunc.PythonModel):
    def predict(self, context, model_input, params=None):
        return model_input * 2


mlflow.pyfunc.save_model(sys.argv[1], python_model=Doubler(), pip_requirements=[])
