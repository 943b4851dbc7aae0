"""All that depends on the kind of device. The rest of the package asks here."""
