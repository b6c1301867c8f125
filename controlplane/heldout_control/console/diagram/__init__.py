"""The page of one run: `reading` fetches, `known` checks, `picture` decides, `routes` serves."""
