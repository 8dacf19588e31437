"""From an operator's settings to a loaded model or add-on, checked to fit."""
