"""Converts the recipes of axolotl and LLaMA-Factory into manifests, for `finetune init --from`."""
