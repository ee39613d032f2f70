"""How much `tune` gains on public programs, beside copies that were tuned by hand."""
