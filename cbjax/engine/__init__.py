"""The engine: from prompts, through the loop on its own thread, to completions.

Start reading at `EngineCore.step`, in `core.py`.
"""
