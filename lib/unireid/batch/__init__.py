"""`unireid study`: finds the notebooks, plans them, executes them headless, and writes the report."""
