"""Fields that the general rules get wrong, by model type. `__init__` holds the configuration's arguments."""

OVERRIDES = {}
