"""Adapters: choosing their layers, attaching them through peft, and running them."""
