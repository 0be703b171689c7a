defaults: [polar]
