"""A backend scores trees and keeps each sequence's state."""
