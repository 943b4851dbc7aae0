"""Imports the slow parts of MLflow, for a fork server that starts the metrics actor."""

import importlib

from raytrainer.loggers.mlflow.client import import_mlflow

import_mlflow()
importlib.import_module("mlflow.store.tracking.sqlalchemy_store")
