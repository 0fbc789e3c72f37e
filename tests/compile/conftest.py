import os

# FA4 and the DSL read these at import. A warm disk cache would answer without compiling anything.
os.environ.update(
    FLASH_ATTENTION_ARCH="sm_100",
    FLASH_ATTENTION_NUM_SMS="148",
    FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED="0",
    CUTE_DSL_ARCH="sm_100a",
)
