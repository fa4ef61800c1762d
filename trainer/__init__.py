"""fitbooth: LoRA and DreamBooth training that is planned to fit the card."""

__version__ = "0.1.0"
