"""Changes that speed a PyTorch program up from outside. Each module applies one when it is run.

They are never imported: playbooks/tuning/fix_file.py joins base.py and some of the others into the
one file that trials run and that users are given. So they use only PyTorch and each other, and no
two of them define the same name.
"""
