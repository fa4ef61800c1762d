"""The commands. Modules here import torch only once their input has been checked."""
