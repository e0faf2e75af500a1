"""What other trainers made: nanoGPT's flags, and the checkpoints and token files of nanoGPT, llama2.c and llm.c."""
