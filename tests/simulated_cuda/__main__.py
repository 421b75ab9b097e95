"""Runs a command with simulated GPUs: `PYTHONPATH=tests python -m simulated_cuda DEVICES COMMAND...`."""

import os
import sys

import simulated_cuda

devices, *command = sys.argv[1:]
os.execvpe(command[0], command, os.environ | simulated_cuda.environment(int(devices)))
