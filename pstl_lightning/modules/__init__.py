"""One LightningModule per domain."""
