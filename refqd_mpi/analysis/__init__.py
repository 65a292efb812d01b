"""Studies, tables, figures and videos from saved runs. Nothing here trains or changes a run."""
