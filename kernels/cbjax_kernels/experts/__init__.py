"""A mixture of experts whose cost follows the experts that are chosen."""
