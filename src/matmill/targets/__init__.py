"""Instruction sets, one file each, and the machine that this process runs on."""
