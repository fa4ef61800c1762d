"""Each kind of device behind one interface. Nothing else knows which kind it runs on."""
