"""Verified matmuls: wrong answers, speed and temperature."""
