"""Sends a campaign's alarms to people, once each, and says when they are over."""
