"""`keel port`: builds an extension that was written for torch's C++ API on the stable ABI."""
