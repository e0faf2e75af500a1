"""Conversations: chat templates, packing them into rows, and chatting with a model."""
