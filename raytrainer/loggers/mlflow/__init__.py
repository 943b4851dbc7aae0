"""The MLflow logger, which sends runs and models to a tracking server or a SQLite file."""
