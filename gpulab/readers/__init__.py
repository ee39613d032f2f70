"""Each reader turns one tool's files into the tables of gpulab.session.tables."""
