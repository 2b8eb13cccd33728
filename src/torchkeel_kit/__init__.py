"""The kit: builds torch extensions on the stable ABI, and proves where they load."""
