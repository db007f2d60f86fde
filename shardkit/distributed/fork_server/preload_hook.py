"""The module that the fork server imports. Importing it preloads the supervisor's module list."""

import os

from shardkit.distributed.fork_server.preload import MODULES_VARIABLE, preload_modules

preload_modules(os.environ[MODULES_VARIABLE].split())
