"""Provides Ray Tune's callbacks for training frameworks. Each module imports its framework."""
