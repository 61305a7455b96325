"""The store. `store.py` is the way in for engines and programs; `admin.py`, which needs no numpy, for maintenance."""
