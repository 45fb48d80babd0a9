"""The loop that joins the engine, the record and an executor."""
